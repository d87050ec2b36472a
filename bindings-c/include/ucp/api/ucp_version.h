// The version of the API, for build systems that read it from this file. MIT OR Apache-2.0.

#include <ucp/api/ucp.h>

#define UCP_API_MAJOR 1
#define UCP_API_MINOR 22
