# make OUT=DIR builds the libraries into DIR; make OUT=DIR check tests them.
OUT ?= ../../target/mlx5-double
CFLAGS ?= -O1 -g
FLAGS = -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread $(CFLAGS)
SHARED = -fPIC -shared -Wl,-z,defs,-z,nodelete,-Bsymbolic,-soname,$(@F)
VERBS = $(filter-out src/mlx5dv.c,$(wildcard src/*.c))
HEADERS = $(wildcard src/*.h)

.PHONY: all check
all: $(OUT)/libibverbs.so $(OUT)/libmlx5.so

$(OUT)/%.so: $(OUT)/%.so.1
	ln -sf $(<F) $@

# Renamed into place, so that a running test never loads half a library.
$(OUT)/libibverbs.so.1: $(VERBS) $(HEADERS) src/libibverbs.map
	mkdir -p $(OUT)
	$(CC) $(FLAGS) $(SHARED) -Wl,--version-script=src/libibverbs.map $(VERBS) -o $@.$$$$ && mv $@.$$$$ $@

$(OUT)/libmlx5.so.1: src/mlx5dv.c $(HEADERS) src/libmlx5.map $(OUT)/libibverbs.so.1
	$(CC) $(FLAGS) $(SHARED) -Wl,--version-script=src/libmlx5.map $< $(OUT)/libibverbs.so.1 -o $@.$$$$ && mv $@.$$$$ $@

# Linked against the real libraries, so that their symbol versions are tested too.
$(OUT)/check: $(wildcard check/*.[ch])
	mkdir -p $(OUT)
	$(CC) $(FLAGS) $(filter %.c,$^) -Wl,-z,now -libverbs -lmlx5 -ldl -o $@

check: all $(OUT)/check
	@LD_LIBRARY_PATH=$(abspath $(OUT)) $(OUT)/check $(ONLY)
