"""Running a model on its ranks: one Worker for each, and an Executor that drives them.

engine.py                       what a Generator starts and stops
executor.py, worker.py          the in-process Executor, and one rank's shard
multiprocess.py, supervisor.py  workers that the Generator starts on its own host
torchrun.py, control_plane.py   workers that a launcher started, on any number of hosts
colocated.py, live_model.py     workers inside a megatron-core training job
process_groups.py               all-reduce and pipeline links; distributed.py has gloo and NCCL
settings.py, placement.py, sizing.py, host.py   what runs where, in how much memory
failures.py, replicas.py, self_test*.py
"""
