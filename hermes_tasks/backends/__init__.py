"""Where guests run. A backend creates one, opens a stream to it and destroys it."""
