"""The inputs on which every backend is checked, one module for each family of ops."""
