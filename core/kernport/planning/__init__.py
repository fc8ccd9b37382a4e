"""From a call to a plan: kernel selection, configs, autotuning and the plan caches."""
