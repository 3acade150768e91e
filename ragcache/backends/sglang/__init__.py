"""The client of an SGLang server that has the plugin. It loads a tokenizer, and no weights."""
