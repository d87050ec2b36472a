/* Regions, keys, put, get and atomics. */
#include "rig.h"

#include <sys/mman.h>
#include <sys/resource.h>

enum { PLACED = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS };

static void flush(void) { DONE(ucp_ep_flush_nbx(a.ep, PLAIN)); }

static ucs_status_t map(void *address, size_t length, unsigned flags, ucp_mem_h *memh)
{
    return ucp_mem_map(context, &(ucp_mem_map_params_t){.field_mask = PLACED, .address = address, .length = length, .flags = flags}, memh);
}

TEST(put_and_get_work_on_both_kinds_of_memory)
{
    char *own = malloc(LARGE);
    for (int allocate = 0; allocate < 2; allocate++) {
        window_t w = open_window(allocate ? NULL : own, LARGE);
        for (size_t n = SMALL; n <= LARGE; n += LARGE - SMALL) {
            DONE(ucp_put_nbx(a.ep, out, n / 4, w.at, w.key, TYPED(ucp_dt_make_contig(4))));
            OK(ucp_worker_fence(a.worker));
            DONE(ucp_get_nbx(a.ep, in, n, w.at, w.key, PLAIN));
            CHECK(arrived(n) && !memcmp(w.bytes, out, n));
        }
        DONE(ucp_put_nbx(a.ep, NULL, 0, w.at, w.key, PLAIN));
        DONE(ucp_get_nbx(a.ep, NULL, 0, 0, NULL, PLAIN));
        DONE(ucp_put_nbx(a.ep, out, 0, 0, (ucp_rkey_h)8, PLAIN));
        ENDS(ucp_put_nbx(a.ep, out, 2, w.at + LARGE - 1, w.key, PLAIN), UCS_ERR_OUT_OF_RANGE);
        close_window(w);
    }
    free(own);
}

TEST(put_and_get_take_vectors_and_a_local_region)
{
    window_t w = open_window(NULL, LARGE), local = open_window(in, LARGE);
    ucp_dt_iov_t from[] = {{out, 5}, {NULL, 0}, {out + 5, LARGE - 5}}, to[] = {{in, 70000}, {in + 70000, LARGE - 70000}};
    DONE(ucp_put_nbx(a.ep, from, 3, w.at, w.key, TYPED(ucp_dt_make_iov())));
    flush();
    DONE(ucp_get_nbx(a.ep, to, 2, w.at, w.key, TYPED(ucp_dt_make_iov())));
    CHECK(arrived(LARGE));
    DONE(ucp_get_nbx(a.ep, in, LARGE, w.at, w.key, PARAM(UCP_OP_ATTR_FIELD_MEMH, .memh = local.memh)));
    CHECK(arrived(LARGE));
    close_window(w);
    close_window(local);
}

TEST(a_list_of_puts_is_one_request)
{
    window_t w = open_window(in, LARGE), v = open_window(NULL, 64);
    size_t lengths[] = {LARGE, 4}, counts[] = {1, 3}, strides[] = {0, 10};
    ucp_dt_local_sgl_t local = {.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS |
                                              UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES,
                                .buffers = (void *[]){out, out}, .lengths = lengths, .counts = counts, .strides = strides};
    ucp_dt_remote_sgl_t remote = {.field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                  .remote_addrs = (uint64_t[]){w.at, v.at}, .rkeys = (ucp_rkey_h[]){w.key, v.key}};
    ucp_request_param_t *param = PARAM(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                                           UCP_OP_ATTR_FIELD_REMOTE_COUNT | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                       .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &remote,
                                       .remote_count = 2, .cb.send = on_send);
    DONE(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, param));
    flush();
    CHECK(seen.calls == 1 && arrived(LARGE));
    for (int block = 0; block < 3; block++) CHECK(!memcmp(v.bytes + 4 * block, out + 10 * block, 4));
    ENDS(ucp_put_nbx(a.ep, &local, 1, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, param), UCS_ERR_INVALID_PARAM);
    counts[1] = 17;
    ENDS(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, param), UCS_ERR_OUT_OF_RANGE);
    flush();
    close_window(w);
    close_window(v);
}

TEST(the_deprecated_puts_and_gets_work)
{
    /* The blocking calls progress only their own worker, so it is the target too. */
    a.ep = connect_with(a.worker, a.worker, (ucp_ep_params_t){0});
    char *own = calloc(1, LARGE);
    window_t w = open_window(own, LARGE);
    OK(ucp_put(a.ep, out, LARGE, w.at, w.key));
    OK(ucp_ep_flush(a.ep));
    OK(ucp_get(a.ep, in, LARGE, w.at, w.key));
    CHECK(arrived(LARGE));
    memset(own, 0, LARGE);
    CHECK(ucp_put_nbi(a.ep, out, LARGE, w.at, w.key) >= 0);
    OK(ucp_worker_flush(a.worker));
    CHECK(ucp_get_nbi(a.ep, in, LARGE, w.at, w.key) >= 0);
    DONE(ucp_worker_flush_nb(a.worker, 0, on_old_send));
    CHECK(arrived(LARGE));
    memset(own, 0, LARGE);
    DONE(ucp_put_nb(a.ep, out, LARGE, w.at, w.key, on_old_send));
    DONE(ucp_ep_flush_nb(a.ep, 0, on_old_send));
    DONE(ucp_get_nb(a.ep, in, LARGE, w.at, w.key, on_old_send));
    CHECK(arrived(LARGE));
    close_window(w);
    free(own);
}

TEST(every_atomic_returns_the_old_word_at_both_widths)
{
    static const struct { ucp_atomic_op_t op; uint64_t operand, after; } steps[] = {
        {UCP_ATOMIC_OP_ADD, 12, 12}, {UCP_ATOMIC_OP_OR, 5, 13},    {UCP_ATOMIC_OP_AND, 7, 5},    {UCP_ATOMIC_OP_XOR, 3, 6},
        {UCP_ATOMIC_OP_SWAP, 9, 9},  {UCP_ATOMIC_OP_CSWAP, 8, 9}, {UCP_ATOMIC_OP_CSWAP, 9, 77}, {UCP_ATOMIC_OP_AND, 0, 0}};
    uint64_t own = 0;
    for (int kind = 0; kind < 4; kind++) {
        window_t w = open_window(kind & 1 ? NULL : &own, 8);
        int wide = kind & 2;
        for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
            uint64_t operand = steps[i].operand, reply = 77;
            uint32_t operand32 = operand, reply32 = 77;
            DONE(ucp_atomic_op_nbx(a.ep, steps[i].op, wide ? (void *)&operand : &operand32, 1, w.at, w.key,
                                   PARAM(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                         .datatype = ucp_dt_make_contig(wide ? 8 : 4), .reply_buffer = wide ? (void *)&reply : &reply32)));
            CHECK((wide ? reply : reply32) == (i ? steps[i - 1].after : 0));
        }
        close_window(w);
    }
}

TEST(an_atomic_with_no_result_copies_its_operand_and_returns_no_request)
{
    uint64_t own = 0;
    window_t w = open_window(&own, 8);
    for (uint64_t i = 1; i <= 2000; i++) CHECK(!ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &i, 1, w.at, w.key, TYPED(ucp_dt_make_contig(8))));
    DONE(ucp_worker_flush_nbx(a.worker, PLAIN));
    CHECK(own == 2000 * 2001 / 2);
    ENDS(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, out, 1, w.at, w.key, TYPED(ucp_dt_make_contig(2))), UCS_ERR_INVALID_PARAM);
    ENDS(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, out, 2, w.at, w.key, TYPED(ucp_dt_make_contig(4))), UCS_ERR_INVALID_PARAM);
    ENDS(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_CSWAP, out, 1, w.at, w.key, TYPED(ucp_dt_make_contig(8))), UCS_ERR_INVALID_PARAM);
    ENDS(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_LAST, out, 1, w.at, w.key, TYPED(ucp_dt_make_contig(8))), UCS_ERR_INVALID_PARAM);
    close_window(w);
}

TEST(the_deprecated_atomics_work)
{
    struct { uint64_t wide; uint32_t narrow; } own = {0};
    uint64_t wide;
    uint32_t narrow;
    a.ep = connect_with(a.worker, a.worker, (ucp_ep_params_t){0});
    window_t w = open_window(&own, sizeof own);
    OK(ucp_atomic_add64(a.ep, 1ul << 40, w.at, w.key));
    OK(ucp_atomic_add32(a.ep, 1, w.at + 8, w.key));
    OK(ucp_worker_flush(a.worker));
    OK(ucp_atomic_fadd64(a.ep, 2, w.at, w.key, &wide));
    OK(ucp_atomic_fadd32(a.ep, 2, w.at + 8, w.key, &narrow));
    CHECK(wide == 1ul << 40 && narrow == 1);
    OK(ucp_atomic_swap64(a.ep, 5, w.at, w.key, &wide));
    OK(ucp_atomic_swap32(a.ep, 6, w.at + 8, w.key, &narrow));
    CHECK(wide == (1ul << 40) + 2 && narrow == 3);
    OK(ucp_atomic_cswap64(a.ep, 5, 7, w.at, w.key, &wide));
    OK(ucp_atomic_cswap32(a.ep, 6, 8, w.at + 8, w.key, &narrow));
    CHECK(wide == 5 && narrow == 6 && own.wide == 7 && own.narrow == 8);
    OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_XOR, 12, 4, w.at + 8, w.key));
    OK(ucp_worker_flush(a.worker));
    DONE(ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FOR, 5, &narrow, 4, w.at + 8, w.key, on_old_send));
    CHECK(narrow == 4 && own.narrow == 5);
    close_window(w);
}

TEST(mapping_follows_the_table_of_flags)
{
    size_t page = sysconf(_SC_PAGESIZE);
    char *reserved = mmap(NULL, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    ucp_mem_advise_params_t advice = {.field_mask = 7, .address = reserved, .length = page, .advice = UCP_MADV_WILLNEED};
    ucp_mem_h memh;
    GIVES(map(NULL, 8, 0, &memh), UCS_ERR_INVALID_PARAM);
    GIVES(map(in, 8, UCP_MEM_MAP_FIXED, &memh), UCS_ERR_INVALID_PARAM);
    GIVES(map(NULL, 8, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, &memh), UCS_ERR_INVALID_PARAM);
    GIVES(map(reserved + 1, 8, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, &memh), UCS_ERR_INVALID_PARAM);
    OK(map(reserved, page, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, &memh));
    OK(ucp_mem_query(memh, &attr));
    CHECK(attr.address == reserved && attr.length == page && attr.mem_type == UCS_MEMORY_TYPE_HOST && !reserved[page - 1]);
    OK(ucp_mem_advise(context, memh, &advice));
    advice.length++;
    GIVES(ucp_mem_advise(context, memh, &advice), UCS_ERR_INVALID_PARAM);
    OK(ucp_mem_unmap(context, memh));
    ucp_mem_print_info("8k", context, printer());
    CHECK(strstr(printed(), "8192"));
}

TEST(an_empty_region_has_a_key)
{
    for (int flags = 0; flags <= UCP_MEM_MAP_ALLOCATE; flags += UCP_MEM_MAP_ALLOCATE) {
        window_t w = {0};
        size_t length;
        void *packed;
        OK(map(NULL, 0, flags, &w.memh));
        OK(ucp_memh_pack(w.memh, &(ucp_memh_pack_params_t){0}, &packed, &length));
        OK(ucp_ep_rkey_unpack(a.ep, packed, &w.key));
        ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
        close_window(w);
    }
}

TEST(a_read_only_region_refuses_puts)
{
    ucp_mem_map_params_t params = {.field_mask = PLACED | UCP_MEM_MAP_PARAM_FIELD_PROT, .address = out, .length = SMALL,
                                   .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ};
    window_t w = {.at = (uintptr_t)out};
    size_t length;
    void *packed;
    OK(ucp_mem_map(context, &params, &w.memh));
    OK(ucp_rkey_pack(context, w.memh, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &w.key));
    ucp_rkey_buffer_release(packed);
    ENDS(ucp_put_nbx(a.ep, in, SMALL, w.at, w.key, PLAIN), UCS_ERR_REJECTED);
    DONE(ucp_get_nbx(a.ep, in, SMALL, w.at, w.key, PLAIN));
    CHECK(arrived(SMALL));
    close_window(w);
}

TEST(keys_compare_point_and_outlive_their_endpoint)
{
    window_t w = open_window(NULL, 64), v = open_window(in, 64);
    ucp_rkey_compare_params_t none = {0};
    int same, forward, backward;
    void *pointer;
    OK(ucp_rkey_compare(a.worker, w.key, w.key, &none, &same));
    OK(ucp_rkey_compare(a.worker, w.key, v.key, &none, &forward));
    OK(ucp_rkey_compare(a.worker, v.key, w.key, &none, &backward));
    CHECK(same == 0 && forward * backward < 0);
    if (getenv("UCX_TLS") && !strcmp(getenv("UCX_TLS"), "tcp")) {
        GIVES(ucp_rkey_ptr(w.key, w.at + 3, &pointer), UCS_ERR_UNREACHABLE);
    } else {
        OK(ucp_rkey_ptr(w.key, w.at + 3, &pointer));
        *(char *)pointer = 42;
        CHECK(w.bytes[3] == 42);
    }
    CHECK(ucp_rkey_ptr(w.key, w.at + 65, &pointer) < 0 && ucp_rkey_ptr(v.key, v.at, &pointer) < 0);
    DONE(ucp_ep_close_nbx(a.ep, PLAIN));
    close_window(w);
    ucp_worker_destroy(a.worker);
    a.worker = NULL;
    close_window(v);
}

TEST(a_key_may_go_while_its_put_is_outstanding)
{
    window_t w = open_window(in, LARGE);
    void *request = ucp_put_nbx(a.ep, out, LARGE, w.at, w.key, PLAIN);
    ucp_rkey_destroy(w.key);
    DONE(request);
    flush();
    CHECK(arrived(LARGE));
    OK(ucp_mem_unmap(context, w.memh));
}

static char *start_of(ucp_mem_h memh)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_query(memh, &attr));
    return attr.address;
}

TEST(an_allocation_takes_a_free_hint_and_brings_locked_pages_in)
{
    size_t page = getpagesize();
    unsigned char present[2];
    ucp_mem_h first, second;
    char *hint = mmap(NULL, 64 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!munmap(hint += 32 * page, 2 * page));
    OK(map(hint, 2 * page, UCP_MEM_MAP_ALLOCATE, &first));
    OK(map(hint, 2 * page, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_LOCK, &second));
    CHECK(start_of(first) == hint && start_of(second) != hint);
    CHECK(!mincore(start_of(second), 2 * page, present) && present[0] & present[1] & 1);
    OK(ucp_mem_unmap(context, first));
    OK(ucp_mem_unmap(context, second));
    munmap(hint - 32 * page, 64 * page);
}

TEST(a_fixed_allocation_that_fails_leaves_the_callers_pages)
{
    struct rlimit before;
    ucp_mem_h memh;
    char *pages = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(pages, out, LARGE);
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){LARGE / 2, before.rlim_max});
    ucs_status_t status = map(pages, LARGE, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, &memh);
    setrlimit(RLIMIT_FSIZE, &before);
    GIVES(status, UCS_ERR_NO_MEMORY);
    CHECK(!memcmp(pages, out, LARGE) && !munmap(pages, LARGE));
    // The range is now free, and is the system's own next choice; then only its upper half is free.
    for (int round = 0; round < 3; round++) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        CHECK(round < 2 || mmap(pages, LARGE / 2, PROT_NONE, flags, -1, 0) == pages);
        OK(map(pages, LARGE, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, &memh));
        CHECK(!pages[0] && !memcmp(pages, pages + 1, LARGE - 1));
        OK(ucp_mem_unmap(context, memh));
    }
}
