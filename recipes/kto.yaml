# KTO. Each pair gives a desirable and an undesirable example; rows with a label work too.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  stage: kto
  datasets:
    - path: recipes/data/preferences.jsonl
      eval_size: 2
  max_length: 256
training:
  output_dir: out/kto
  num_train_epochs: 1
  per_device_train_batch_size: 2
  learning_rate: 5e-6
