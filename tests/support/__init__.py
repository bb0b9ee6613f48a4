"""What the tests share: real ranks, real scripts, and the simulated accelerator."""
