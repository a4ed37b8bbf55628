"""The IR: graphs, types and dims, and how they are built, checked and printed."""
