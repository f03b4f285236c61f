import resource
import signal

# A shell's background job inherits an ignored SIGINT, and so would the processes that we start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Crowds of connections need more than the 1024 descriptors that a login usually starts with.
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
