"""Joins the addresses that the simulator recorded to the threads that the compiler gave them to."""
