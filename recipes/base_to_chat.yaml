# Teaches a base model to chat. It is saved with the template, and stops at <|im_end|>.
model: HuggingFaceTB/SmolLM2-135M
data:
  datasets:
    - recipes/data/support.jsonl
  chat_template: chatml
  max_length: 256
training:
  output_dir: out/base_to_chat
  num_train_epochs: 6
  per_device_train_batch_size: 4
  learning_rate: 5e-4
  activation_checkpointing: false
  save_strategy: "no"
