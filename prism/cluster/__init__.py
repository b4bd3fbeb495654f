"""Members as running services, the launcher that starts them, and the ranks' interface."""
