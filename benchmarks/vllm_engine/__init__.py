"""A Llama in vLLM's own engine, with only the attention backend swapped."""
