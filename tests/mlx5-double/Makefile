# make OUT=DIR builds DIR/libmlx5-double.so; the targets `check` and `ucx` test it.
OUT ?= ../../target/mlx5-double
CFLAGS ?= -O2 -g
FLAGS = -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread $(CFLAGS)
DOUBLE = $(abspath $(OUT))/libmlx5-double.so
SHARED = -fPIC -shared -fvisibility=hidden -Wl,-z,defs,-z,now,-z,nodelete,-Bsymbolic

.PHONY: all check ucx
all: $(DOUBLE)

# Renamed into place, so that a running test never loads half a library. Callers pass NULL where
# glibc's headers rule it out, so our tests for that must stay.
$(DOUBLE): $(wildcard src/*.[ch])
	mkdir -p $(OUT)
	$(CC) $(FLAGS) -fno-delete-null-pointer-checks $(SHARED) $(filter %.c,$^) -ldl -o $@.$$$$ && mv $@.$$$$ $@

$(OUT)/check: $(wildcard check/*.[ch])
	mkdir -p $(OUT)
	$(CC) $(FLAGS) -O1 $(filter %.c,$^) -libverbs -lmlx5 -ldl -o $@

$(OUT)/ucx-pair: ucx/pair.c
	mkdir -p $(OUT)
	$(CC) $(FLAGS) $< -lucp -lucs -ldl -o $@

check: all $(OUT)/check
	@LD_PRELOAD=$(DOUBLE) $(OUT)/check $(ONLY)

ucx: all $(OUT)/ucx-pair
	@for link in 0 1; do for transport in rc_mlx5 dc_mlx5; do \
	    LD_PRELOAD=$(DOUBLE) MLX5_DOUBLE_ROCE=$$link $(OUT)/ucx-pair $$transport || exit; \
	done; done
