"""Publishing to Kafka. Only `settings` and `messages` can be imported without the `kafka` extra."""
