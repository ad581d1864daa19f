#pragma once

#include <string>

namespace sparseconv::bindings {

// Makes torch's threads those of cpu/team.h. `torch_module` is the file of torch._C.
void join_torch_team(const std::string& torch_module);

}  // namespace sparseconv::bindings
