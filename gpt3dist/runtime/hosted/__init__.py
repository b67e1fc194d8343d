"""An engine inside a training job, on the ranks that hold a megatron-core model."""
