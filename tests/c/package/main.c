/* A program that finds rucx as it would UCX. */
#include <ucs/type/status.h>

#ifndef UCP_API_RUCX
#error "this is another UCX's header"
#endif

int main(void) { return *ucs_status_string(UCS_OK) != 'S' || *ucs_memory_type_names[UCS_MEMORY_TYPE_HOST] != 'h'; }
