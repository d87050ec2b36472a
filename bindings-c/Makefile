# make -C bindings-c install PREFIX=/absolute/dir [FEATURES=verbs] [DESTDIR=staging] [PROFILE=dev]
#
#   all           builds the libraries and the tools
#   install       installs them; install-lib leaves out rucx_info and rucx_perftest
#   header        regenerates include/ucp/api/ucp.h; check-header fails if it is stale

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
CFLAGS ?= -O2
READELF ?= readelf
OBJCOPY ?= objcopy

target := $(shell $(CARGO) metadata --format-version 1 --no-deps | \
	sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
built = $(target)/$(CARGO_BUILD_TARGET)/$(PROFILE:dev=debug)
linked = $(built)/ucx
root = $(DESTDIR)$(PREFIX)
header = include/ucp/api/ucp.h
generate = $(CARGO) run --locked --quiet -p rucx-c --features header --bin rucx-header
cargo_build = $(CARGO) build --locked --profile $(PROFILE) --features '$(FEATURES)'

# UCX has many headers for what is in our one.
forwards = ucp/api/ucp_def.h ucp/api/ucp_compat.h ucm/api/ucm.h \
	ucs/config/types.h ucs/memory/memory_type.h ucs/sys/compiler_def.h \
	ucs/type/cpu_set.h ucs/type/status.h ucs/type/thread_mode.h
system_libs = $(if $(filter verbs,$(FEATURES)),-libverbs) -lpthread -ldl -lrt -lm
# The helper thread of a context that was never cleaned up outlives a dlclose, hence nodelete.
link = $(CC) -shared $(LDFLAGS) -Wl,--gc-sections,--as-needed,-z,relro,-z,now,-z,defs,-z,nodelete,-z,noexecstack

.PHONY: all lib install install-lib check-prefix header check-header
.NOTPARALLEL:

# The Rust code is linked into one object, so that all but the ABI's names can be hidden.
define link_libraries
mkdir -p '$(linked)'
for name in log shared ucs uct ucx_info; do \
	$(CC) -std=gnu11 -fPIC -Wall $(CFLAGS) -Iinclude -c libraries/$$name.c -o '$(linked)/'$$name.o || exit; done
cd '$(linked)' && $(READELF) -sW ../librucx.a | \
	awk '$$5 == "GLOBAL" && $$7 != "UND" && $$8 ~ /^(uc[pm]|rucx)_[a-z0-9_]+$$/ { print $$8 }' >ucp.names && \
	$(LD) -r --force-group-allocation $$(sed 's/^/-u /' ucp.names) ../librucx.a -o ucp.o && \
	$(OBJCOPY) --keep-global-symbols ucp.names -R .llvmbc -R .llvmcmd $(if $(filter release,$(PROFILE)),--strip-debug) ucp.o
cd '$(linked)' && rm -f libucp.a && $(AR) rcs libucp.a ucp.o log.o shared.o ucs.o uct.o && \
	$(link) -Wl,-soname,libucp.so.0 ucp.o log.o shared.o $(system_libs) -o libucp.so.0 && \
	$(link) -Wl,-soname,libucs.so.0,-rpath,'$$ORIGIN' ucs.o shared.o libucp.so.0 -o libucs.so.0 && \
	$(link) -Wl,-soname,libuct.so.0,-rpath,'$$ORIGIN' uct.o libucp.so.0 -o libuct.so.0 && \
	$(CC) $(LDFLAGS) -Wl,-rpath,'$$ORIGIN/../lib' ucx_info.o libuct.so.0 libucp.so.0 -ldl -o ucx_info
endef

all:
	$(cargo_build) -p rucx-c -p rucx-perftest
	$(link_libraries)

lib:
	$(cargo_build) -p rucx-c
	$(link_libraries)

# make -C changes the directory, so a relative prefix would not mean what was typed.
check-prefix:
	@case '$(PREFIX)' in /*) ;; *) echo 'PREFIX must be an absolute path, not "$(PREFIX)"' >&2; exit 1 ;; esac

define install_library
for name in ucp ucs uct; do \
	install -D -m 755 '$(linked)/'lib$$name.so.0 '$(root)/lib/'lib$$name.so.0.0.0 || exit; done
install -m 644 '$(linked)/libucp.a' '$(root)/lib'
cd '$(root)/lib' && for pair in ucp:ucp ucs:ucs uct:uct ucm:ucp ucs_signal:ucs; do for end in so so.0; do \
	ln -sf lib$${pair#*:}.so.0.0.0 lib$${pair%:*}.$$end || exit; done; done
cd '$(root)/lib' && for name in ucs uct ucm; do ln -sf libucp.a lib$$name.a || exit; done
install -D -m 755 -t '$(root)/bin' '$(linked)/ucx_info'
for name in $$(find include -name '*.h'); do install -D -m 644 $$name '$(root)/'$$name || exit; done
for name in $(forwards); do \
	echo '#include <ucp/api/ucp.h>' | install -D -m 644 /dev/stdin '$(root)/include/'$$name || exit; done
for name in ucx ucx-uct ucx-ucs; do \
	{ echo 'prefix=$(PREFIX)' | sed 's/ /\\ /g'; printf '%s\n' 'libdir=$${prefix}/lib' 'includedir=$${prefix}/include' ''; \
	sed 's/@LIBS@/$(strip $(system_libs))/' package/$$name.pc; } | \
	install -D -m 644 /dev/stdin '$(root)/lib/pkgconfig/'$$name.pc || exit; done
install -D -m 644 -t '$(root)/lib/cmake/ucx' package/*.cmake
endef

install: check-prefix all
	$(install_library)
	install -D -m 755 -t '$(root)/bin' '$(built)/rucx_info' '$(built)/rucx_perftest'

install-lib: check-prefix lib
	$(install_library)

header:
	text=$$($(generate)) && printf '%s\n' "$$text" >$(header)

check-header:
	$(generate) | diff -u $(header) - || { echo 'the header is stale: run make -C bindings-c header' >&2; exit 1; }
