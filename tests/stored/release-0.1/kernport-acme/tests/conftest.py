pytest_plugins = ["kernport.testing.pytest_plugin"]
