"""Ways to train. Each builds experiments for the one loop, but for the baselines."""
