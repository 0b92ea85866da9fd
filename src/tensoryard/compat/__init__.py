"""Other libraries' interfaces on tensoryard, so that switching is a change of imports."""
