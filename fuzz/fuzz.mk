# libFuzzer targets, with ASan and UBSan. They need clang.
FUZZ_SECONDS ?= 600
CORE_C := rdmacm_core/soft/native
FUZZERS := iwarp_receive rc_receive messenger_frames shm_ring
iwarp_receive_C := $(CORE_C) plugins/iwarp/rdmacm_iwarp/soft/native
rc_receive_C := $(CORE_C) plugins/ib/rdmacm_ib/engine/native plugins/roce/rdmacm_roce/soft/native
messenger_frames_C := rdmacm_core/messaging/native tests/messaging
shm_ring_C := $(CORE_C) plugins/shm/rdmacm_shm/native
shm_ring_FLAGS := -Wl,--wrap=mmap,--wrap=munmap
# These need Python, a thread or a main of their own.
NOT_FUZZED := $(addprefix %/,door.c door_memory.c door_messenger.c door_operation.c door_rail.c driver.c \
	poller.c watch.c simulation.c cables.c messages.c transfers.c)

# Hypothesis targets.
PARSERS := cm mpa messages tokens urls config
cm_TESTS := tests/ib/test_messages.py
mpa_TESTS := tests/iwarp/test_startup.py
messages_TESTS := tests/endpoint/test_unruly_peers.py tests/endpoint/test_formats.py -k 'not token'
tokens_TESTS := tests/endpoint/test_formats.py -k token
urls_TESTS := tests/config/test_properties.py -k 'url or address'
config_TESTS := tests/config/test_properties.py -k 'settings or file'

.PHONY: fuzz fuzz-replay
.PRECIOUS: build/fuzz/%

fuzz: $(FUZZERS:%=fuzz-run-%) $(PARSERS:%=fuzz-parser-%)

fuzz-replay: $(FUZZERS:%=build/fuzz/%)
	for name in $(FUZZERS); do build/fuzz/$$name fuzz/corpus/$$name/* || exit; done

fuzz-run-%: build/fuzz/%
	mkdir -p $<.corpus
	$< -max_len=512 -max_total_time=$(FUZZ_SECONDS) -print_coverage=1 -artifact_prefix=$<. \
		$<.corpus fuzz/corpus/$*

fuzz-parser-%: $(VENV)/.built $(VENV)/.extra-test
	end=$$(($$(date +%s) + $(FUZZ_SECONDS))); while [ $$(date +%s) -lt $$end ]; do \
		FUZZ_EXAMPLES=3000 $(BIN)/pytest -q --timeout=0 -m hypothesis $($*_TESTS) || exit; done

build/fuzz/%: fuzz/%.c $(NATIVE)
	mkdir -p build/fuzz
	clang -g -O1 -Wall -Wextra -Werror -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		$($*_FLAGS) $($*_C:%=-I%) $< $(filter-out $(NOT_FUZZED),$(wildcard $($*_C:%=%/*.c))) -o $@
