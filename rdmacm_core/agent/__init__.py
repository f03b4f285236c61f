"""Memory that is shared with many peers, over connections that come and go by themselves."""
