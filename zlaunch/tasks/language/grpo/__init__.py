"""`task: grpo`. Reward functions run in a process of their own, whose code is in `zlaunch.rewards`."""
