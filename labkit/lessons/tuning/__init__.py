"""The chapter on debugging and tuning: a kernel that is wrong and slow, and its mending."""
