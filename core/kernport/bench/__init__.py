"""Times ops beside their peers. docs/benchmarks.md has the method."""
