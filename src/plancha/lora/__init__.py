"""Where scripts that were written for vLLM look for `LoRARequest`."""
