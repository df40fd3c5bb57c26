// The program through which propfan::devices() asks the driver, so that its own process need not start it.
#include <iostream>

#include "api/devices.h"
#include "api/gpu_listing.h"

int main() { std::cout << propfan::api::write_listing(propfan::api::gpus()); }
