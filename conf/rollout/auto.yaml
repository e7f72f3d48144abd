# vLLM when it is installed, there is a GPU and there is no adapter, else local.
name: auto
