# Agent traces under a template that drops earlier reasoning. The model computes each history, and the tools, once.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  datasets:
    - path: recipes/data/agent.jsonl
      eval_size: 2
  chat_template: recipes/reasoning.jinja  # leave this out for a reasoning model, which has its own
  max_length: 1024
  packing: true
  share_prefixes: true
training:
  output_dir: out/agent
  num_train_epochs: 2
  per_device_train_batch_size: 1
  learning_rate: 3e-4
  activation_checkpointing: false
  logging_steps: 5
  eval_on_start: true
  save_strategy: "no"
