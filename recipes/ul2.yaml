# UL2 denoising with the paper's seven denoisers.
model: google-t5/t5-small
data:
  stage: ul2
  datasets:
    - path: recipes/data/manual.jsonl
      eval_size: 4
  max_length: 64
  ul2:
    denoisers: ul2
training:
  output_dir: out/ul2
  max_steps: 20
  per_device_train_batch_size: 4
  learning_rate: 3e-4
  eval_strategy: steps
  eval_steps: 10
  eval_on_start: true
