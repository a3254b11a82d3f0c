"""The ops inside other libraries. Import the one you want: `transformers`, `dtensor` or `ring`."""
