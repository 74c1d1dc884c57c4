"""The vLLM engine. vLLM runs in a process of its own, as it must own the default process group."""
