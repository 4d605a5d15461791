"""Records to token blocks: chat spans, tokenizer back ends, and what each stage needs."""
