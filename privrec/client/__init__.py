"""The Flower ClientApp: a shard in, a bounded and noised update out."""
