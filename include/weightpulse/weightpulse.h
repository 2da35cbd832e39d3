#pragma once

#include <weightpulse/broadcaster.h>
#include <weightpulse/checkpoint.h>
#include <weightpulse/doctor.h>
#include <weightpulse/engine.h>
#include <weightpulse/engine_client.h>
#include <weightpulse/error.h>
#include <weightpulse/fleet.h>
#include <weightpulse/folder.h>
#include <weightpulse/history.h>
#include <weightpulse/patch.h>
#include <weightpulse/placement.h>
#include <weightpulse/profile.h>
#include <weightpulse/publisher.h>
#include <weightpulse/server.h>
#include <weightpulse/sharded.h>
#include <weightpulse/subscriber.h>
