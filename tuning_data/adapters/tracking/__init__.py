"""`track`: which rows each optimizer step held, and each dataset's loss.

1. Each training row gets its origins as one more column (`store/origin_column.py`). So it keeps them through whatever
   a trainer maps, filters, shuffles or repeats.
2. When training begins, `callback.py` wraps the loader's collator. That takes the column off, and sends each batch in
   a *parcel* with its *contents*: the origins and tokens of its pieces (`contents.py`).
3. Workers run ahead, but Accelerate moves a batch to the device only as it hands it to the trainer. Then the parcel
   opens (`parcels.py`). The trainer, the model and the reward functions get what they would without `track`.
4. During a step, a hook sees each forward pass (`step_hook.py`). `losses.py` adds up by dataset what the pass computed
   for each token (`token_losses.py`). For GRPO and RLOO, `prompts.py` finds which prompts it was given.
5. At the step's end, `starts.py` has its contents written to the output folder, where `trace` finds them.
"""
