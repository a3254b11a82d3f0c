"""One module for each kernel: what it supports, its config, its parameters and its grid."""
