"""Speed and parity checks against other libraries. Run from the checkout's root."""
