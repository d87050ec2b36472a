/* Null handles, missing fields and what needs a GPU are refused with a status. */
#include "rig.h"

#define INVALID(call) GIVES(call, UCS_ERR_INVALID_PARAM)
#define NOT_STARTED(call) GIVES(UCS_PTR_STATUS(call), UCS_ERR_INVALID_PARAM)

TEST(a_null_handle_is_an_invalid_parameter)
{
    void *any = in, *pointer;
    size_t length;
    int number;
    INVALID(ucp_lib_query(NULL));
    INVALID(ucp_config_read(NULL, NULL, NULL));
    INVALID(ucp_config_modify(NULL, "TLS", "all"));
    INVALID(ucp_init(NULL, NULL, any));
    INVALID(ucp_context_query(NULL, any));
    INVALID(ucp_context_query(context, NULL));
    INVALID(ucp_worker_create(NULL, any, any));
    INVALID(ucp_worker_create(context, any, NULL));
    INVALID(ucp_worker_query(NULL, any));
    INVALID(ucp_worker_get_address(NULL, any, &length));
    INVALID(ucp_worker_address_query(NULL, any));
    INVALID(ucp_worker_get_efd(NULL, &number));
    INVALID(ucp_worker_arm(NULL));
    INVALID(ucp_worker_wait(NULL));
    INVALID(ucp_worker_signal(NULL));
    INVALID(ucp_worker_fence(NULL));
    INVALID(ucp_worker_flush(NULL));
    INVALID(ucp_worker_set_am_recv_handler(NULL, any));
    INVALID(ucp_stream_worker_poll(NULL, any, 1, 0));
    INVALID(ucp_listener_create(NULL, any, any));
    INVALID(ucp_listener_query(NULL, any));
    INVALID(ucp_listener_reject(NULL, NULL));
    INVALID(ucp_conn_request_query(NULL, any));
    INVALID(ucp_ep_create(NULL, any, any));
    INVALID(ucp_ep_query(NULL, any));
    INVALID(ucp_ep_evaluate_perf(NULL, any, any));
    INVALID(ucp_ep_flush(NULL));
    INVALID(ucp_ep_rkey_unpack(NULL, any, any));
    INVALID(ucp_ep_rkey_unpack(a.ep, NULL, any));
    INVALID(ucp_mem_map(NULL, any, any));
    INVALID(ucp_mem_unmap(context, NULL));
    INVALID(ucp_mem_query(NULL, any));
    INVALID(ucp_mem_advise(context, NULL, any));
    INVALID(ucp_memh_pack(NULL, any, &pointer, &length));
    INVALID(ucp_rkey_ptr(NULL, 0, &pointer));
    INVALID(ucp_rkey_compare(a.worker, NULL, NULL, any, &number));
    INVALID(ucp_dt_create_generic(NULL, NULL, any));
    INVALID(ucp_request_check_status(NULL));
    INVALID(ucp_request_query(NULL, any));
    INVALID(ucp_put_nbi(NULL, out, 1, 0, NULL));
    INVALID(ucp_atomic_fadd64(NULL, 1, 0, NULL, any));
    NOT_STARTED(ucp_put_nbx(a.ep, out, 1, 0, NULL, PLAIN));
    NOT_STARTED(ucp_get_nbx(NULL, in, 1, 0, NULL, PLAIN));
    NOT_STARTED(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, out, 1, 0, NULL, TYPED(ucp_dt_make_contig(8))));
    NOT_STARTED(ucp_tag_send_nbx(NULL, out, 1, 0, PLAIN));
    NOT_STARTED(ucp_tag_send_nbx(a.ep, out, 1, 0, NULL));
    NOT_STARTED(ucp_tag_send_nbx(a.ep, NULL, 1, 0, PLAIN));
    NOT_STARTED(ucp_tag_send_sync_nbx(NULL, out, 1, 0, PLAIN));
    NOT_STARTED(ucp_tag_recv_nbx(NULL, in, 1, 0, 0, PLAIN));
    NOT_STARTED(ucp_tag_recv_nbx(a.worker, NULL, 1, 0, 0, PLAIN));
    NOT_STARTED(ucp_tag_msg_recv_nbx(a.worker, in, 1, NULL, PLAIN));
    NOT_STARTED(ucp_am_send_nbx(NULL, 1, NULL, 0, NULL, 0, PLAIN));
    NOT_STARTED(ucp_am_send_nbx(a.ep, 1, NULL, 1, NULL, 0, PLAIN));
    NOT_STARTED(ucp_am_recv_data_nbx(a.worker, NULL, in, 1, PLAIN));
    NOT_STARTED(ucp_stream_send_nbx(NULL, out, 1, PLAIN));
    NOT_STARTED(ucp_stream_recv_nbx(NULL, in, 1, &length, PLAIN));
    NOT_STARTED(ucp_stream_recv_data_nb(NULL, &length));
    NOT_STARTED(ucp_ep_flush_nbx(NULL, PLAIN));
    NOT_STARTED(ucp_ep_close_nbx(NULL, PLAIN));
    NOT_STARTED(ucp_ep_modify_nb(NULL, any));
    NOT_STARTED(ucp_worker_flush_nbx(NULL, PLAIN));
    CHECK(!ucp_worker_progress(NULL) && !ucp_tag_probe_nb(NULL, 0, 0, 0, any));
}

TEST(calls_with_no_result_ignore_null)
{
    ucp_config_release(NULL);
    ucp_cleanup(NULL);
    ucp_worker_destroy(NULL);
    ucp_worker_release_address(a.worker, NULL);
    ucp_listener_destroy(NULL);
    ucp_ep_destroy(NULL);
    ucp_rkey_destroy(NULL);
    ucp_rkey_buffer_release(NULL);
    ucp_request_free(NULL);
    ucp_request_release(NULL);
    ucp_request_cancel(a.worker, NULL);
    ucp_am_data_release(a.worker, NULL);
    ucp_stream_data_release(a.ep, NULL);
    ucp_get_version(NULL, NULL, NULL);
    ucp_context_print_info(context, NULL);
    FILE *stream = printer();
    ucp_config_print(NULL, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    ucp_context_print_info(NULL, stream);
    ucp_worker_print_info(NULL, stream);
    ucp_ep_print_info(NULL, stream);
    CHECK(!*printed());
}

TEST(a_missing_field_or_a_senseless_value_is_an_invalid_parameter)
{
    void *zeros = in, *result = in + 1024;
    INVALID(ucp_init(zeros, NULL, result));
    INVALID(ucp_ep_create(a.worker, zeros, result));
    INVALID(ucp_listener_create(a.worker, zeros, result));
    INVALID(ucp_mem_map(context, zeros, result));
    INVALID(ucp_worker_set_am_recv_handler(a.worker, zeros));
    INVALID(ucp_ep_evaluate_perf(a.ep, zeros, result));
    INVALID(ucp_dt_create_generic(zeros, NULL, result));
    INVALID(ucp_worker_create(context, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = 99}, result));
    INVALID(ucp_worker_create(context, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 3}, result));
    NOT_STARTED(ucp_tag_send_nbx(a.ep, out, SIZE_MAX / 2, 0, TYPED(ucp_dt_make_contig(4))));
    NOT_STARTED(ucp_tag_send_nbx(a.ep, out, 1, 0, TYPED(UCP_DATATYPE_STRIDED)));
    NOT_STARTED(ucp_tag_send_nbx(a.ep, out, 1, 0, TYPED(UCP_DATATYPE_GENERIC)));
    NOT_STARTED(ucp_tag_send_nbx(a.ep, (&(ucp_dt_iov_t){NULL, 1}), 1, 0, TYPED(ucp_dt_make_iov())));
    NOT_STARTED(ucp_tag_recv_nbx(a.worker, in, 1, 0, 0, PARAM(UCP_OP_ATTR_FIELD_REQUEST)));
    GIVES(ucp_ep_create(a.worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = zeros}, result), UCS_ERR_INVALID_ADDR);
    GIVES(ucp_ep_rkey_unpack(a.ep, zeros, result), UCS_ERR_INVALID_ADDR);
}

TEST(what_needs_a_gpu_or_an_offload_engine_is_unsupported)
{
    window_t w = open_window(NULL, 8);
    void *result = in;
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                .memory_type = UCS_MEMORY_TYPE_CUDA, .exported_memh_buffer = out};
    GIVES(ucp_mem_map(context, &map, result), UCS_ERR_UNSUPPORTED);
    map.field_mask = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER;
    GIVES(ucp_mem_map(context, &map, result), UCS_ERR_UNSUPPORTED);
    GIVES(ucp_memh_pack(w.memh, &(ucp_memh_pack_params_t){UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT}, result, result), UCS_ERR_UNSUPPORTED);
    ENDS(ucp_put_nbx(a.ep, out, 8, w.at, w.key, PARAM(UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_ROCM)), UCS_ERR_UNSUPPORTED);
    DONE(ucp_put_nbx(a.ep, out, 8, w.at, w.key, PARAM(UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_UNKNOWN)));
    DONE(ucp_ep_flush_nbx(a.ep, PLAIN));
    close_window(w);
}
