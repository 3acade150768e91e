"""From messages to tokens and spans: the chat template, recognising stored chunks, aligning them."""
