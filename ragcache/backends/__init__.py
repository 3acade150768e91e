"""Where the language model runs: in this process, or on an SGLang server."""
