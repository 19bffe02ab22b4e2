"""From what a user passes to `add_table` to a feed. `opening.py` has the steps in order.

Rows go by three names. A *segment* is a stretch of an input that can be read on its own, such as a Parquet row
group. Reading it gives a *frame*, a polars DataFrame. The feed cuts frames into the *batch* of each cycle.
"""
