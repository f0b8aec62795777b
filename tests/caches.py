"""Empties the launch caches, for a test that changes what a plan would choose."""

import gc
from functools import cache

from labkit._runtime.launch import Cache


@cache
def all_caches():
    return [each for each in gc.get_objects() if type(each) is Cache]


def forget():
    for each in all_caches():
        each.clear()
