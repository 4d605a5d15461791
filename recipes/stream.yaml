# A weighted mix of conversations and plain text, streamed. Run it again, on any hardware, to resume.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  stage: sft
  datasets:
    - path: recipes/data/support.jsonl
      weight: 3
      eval_size: 4
    - path: recipes/data/manual.jsonl
      weight: 1
  mix_by: trained_tokens
  streaming: true
  lanes: 2
  max_length: 256
  packing: true
training:
  output_dir: out/stream
  max_steps: 20
  per_device_train_batch_size: 1
  learning_rate: 5e-5
  save_steps: 10
  resume_from_checkpoint: true
