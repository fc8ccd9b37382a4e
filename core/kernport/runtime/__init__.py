"""Who runs a call: discovery, selection, launch plans and the simulator. It knows no single op."""
