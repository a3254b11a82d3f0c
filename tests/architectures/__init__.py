"""Every architecture of transformers, shrunk and random, against its eager attention."""
