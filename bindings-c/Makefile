# make -C bindings-c install PREFIX=/absolute/dir [FEATURES=verbs] [DESTDIR=staging] [PROFILE=dev]
#
#   all           builds the library and the tools
#   install       installs them; install-lib leaves the tools out
#   header        regenerates include/ucp/api/ucp.h; check-header fails if it is stale

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
NM ?= nm
OBJCOPY ?= objcopy

target = $(shell $(CARGO) metadata --format-version 1 --no-deps | \
	sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
built = $(target)/$(CARGO_BUILD_TARGET)/$(PROFILE:dev=debug)
root = $(DESTDIR)$(PREFIX)
header = include/ucp/api/ucp.h
generate = $(CARGO) run --locked --quiet -p rucx-c --features header --bin rucx-header
cargo_build = $(CARGO) build --locked --profile $(PROFILE) --features '$(FEATURES)'

# UCX is four libraries and many headers. Here each is another name for the one.
aliases = ucs uct ucm
forwards = ucp/api/ucp_def.h ucp/api/ucp_compat.h ucp/api/ucp_version.h ucm/api/ucm.h \
	ucs/config/types.h ucs/memory/memory_type.h ucs/sys/compiler_def.h \
	ucs/type/cpu_set.h ucs/type/status.h ucs/type/thread_mode.h
system_libs = $(if $(filter verbs,$(FEATURES)),-libverbs) -lpthread -ldl -lrt -lm

.PHONY: all lib install install-lib check-prefix header check-header
.NOTPARALLEL:

all:
	$(cargo_build) -p rucx-c -p rucx-perftest

lib:
	$(cargo_build) -p rucx-c

# make -C changes the directory, so a relative prefix would not mean what was typed.
check-prefix:
	@case '$(PREFIX)' in /*) ;; *) echo 'PREFIX must be an absolute path, not "$(PREFIX)"' >&2; exit 1 ;; esac

# The static library is linked into one object, so that all but the ABI's names can be hidden.
define install_library
install -D -m 755 '$(built)/librucx.so' '$(root)/lib/libucp.so.0.0.0'
cd '$(built)' && $(NM) -D --defined-only librucx.so | cut -d' ' -f3 >ucp.names && \
	$(LD) -r --force-group-allocation $$(sed 's/^/-u /' ucp.names) librucx.a -o ucp.o && \
	$(OBJCOPY) --keep-global-symbols ucp.names -R .llvmbc -R .llvmcmd ucp.o && \
	rm -f libucp.a && $(AR) rcs libucp.a ucp.o
install -m 644 '$(built)/libucp.a' '$(root)/lib'
cd '$(root)/lib' && for name in ucp $(aliases); do \
	ln -sf libucp.so.0.0.0 lib$$name.so.0 && ln -sf libucp.so.0.0.0 lib$$name.so || exit; done
install -D -m 644 $(header) '$(root)/$(header)'
for name in $(forwards); do \
	echo '#include <ucp/api/ucp.h>' | install -D -m 644 /dev/stdin '$(root)/include/'$$name || exit; done
{ echo 'prefix=$(PREFIX)' | sed 's/ /\\ /g'; sed 's/@LIBS@/$(strip $(system_libs))/' ucx.pc.in; } | \
	install -D -m 644 /dev/stdin '$(root)/lib/pkgconfig/ucx.pc'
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
