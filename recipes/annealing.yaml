# A run that ends on its best data, logs each dataset's loss, and keeps a benchmark out of its rows.
#   tuning-data train recipes/annealing.yaml
#   tuning-data trace out/annealing 7
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  stage: sft
  datasets:
    - path: recipes/data/support.jsonl
    - path: recipes/data/answers.jsonl
      handlers: [{name: explode_column, column: answers}]
      columns: {instruction: question, output: answers}
  phases:
    - {size: 24, weights: {support: 5, answers: 1}}
    - {size: 12, weights: {support: 1, answers: 5}}
  track: true
  eval_size: 0.15
  split_by: prompt
  decontaminate: [recipes/data/benchmark.jsonl]
  seed: 4
  max_length: 256
  packing: true
training:
  output_dir: out/annealing
  num_train_epochs: 1
  per_device_train_batch_size: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  logging_steps: 2
  eval_strategy: epoch
  save_total_limit: 1
