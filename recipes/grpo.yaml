# GRPO; add trainer=rloo for RLOO. The reward function is code, so the command line loads it:
#   tuning-data train recipes/grpo.yaml --import recipes/rewards.py
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward_functions: [contains_answer]
data:
  stage: prompt
  datasets:
    - recipes/data/sums.jsonl
  max_length: 128
training:
  output_dir: out/grpo
  max_steps: 4
  per_device_train_batch_size: 4
  num_generations: 4
  max_completion_length: 16
  learning_rate: 1e-6
