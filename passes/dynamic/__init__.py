"""Sizes that change: cuts where data decides one, and buckets that serve many."""
