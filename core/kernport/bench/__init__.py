"""Times ops against other implementations (peers). docs/benchmarks.md has the method."""
