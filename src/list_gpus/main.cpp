// The program through which propfan::devices() asks the driver, so that its own process need not start it.
#include <iostream>

#include "engine/devices.h"
#include "engine/gpu_listing.h"

int main() { std::cout << propfan::engine::write_listing(propfan::engine::gpus()); }
